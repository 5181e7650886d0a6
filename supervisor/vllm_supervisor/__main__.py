from vllm_supervisor.cli.main import main

raise SystemExit(main())
