"""From a project to a cluster that is ready: what is missing, as steps that can be shown, agreed to and repeated."""
