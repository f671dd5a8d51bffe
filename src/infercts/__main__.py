from infercts.cli.app import main

main()
