from pykls.cli import main

main()
