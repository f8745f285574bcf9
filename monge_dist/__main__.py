from monge_dist.cli.app import main

main()
