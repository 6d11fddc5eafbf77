from everydevice.cli import main

main(prog_name="everydevice")
