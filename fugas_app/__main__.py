from fugas_app.cli import main

main()
