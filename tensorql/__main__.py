from tensorql.shell.cli import main

main()
