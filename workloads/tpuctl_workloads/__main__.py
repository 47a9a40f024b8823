import sys

from tpuctl_workloads.runtime.supervisor import main

sys.exit(main())
