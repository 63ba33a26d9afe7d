from crosstune.cli.main import main

main()
