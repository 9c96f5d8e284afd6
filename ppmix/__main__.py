from ppmix.cli import run

run()
