from recloom.cli import main

main()
