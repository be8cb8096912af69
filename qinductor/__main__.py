from qinductor.cli import main

raise SystemExit(main())
