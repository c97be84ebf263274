from shapelog.cli import main

main()
