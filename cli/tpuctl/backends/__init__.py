"""Starting, watching and stopping a process for each host."""
