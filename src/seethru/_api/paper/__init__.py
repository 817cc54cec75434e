"""The single steps of the two papers, which `seethru.paper` exports."""
