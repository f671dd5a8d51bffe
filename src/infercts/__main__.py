from infercts.cli.start import main

main()
