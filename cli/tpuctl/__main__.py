from tpuctl.commands.main import main

main()
