from detkit.cli import main

raise SystemExit(main())
