from fedgant.cli.main import main

main()
