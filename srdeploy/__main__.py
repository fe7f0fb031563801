from srdeploy.cli import main

main(prog_name="srdeploy")
