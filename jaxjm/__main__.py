from jaxjm.cli.process import main

main()
