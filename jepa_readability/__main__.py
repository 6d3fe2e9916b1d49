from jepa_readability.cli.main import main

main()
