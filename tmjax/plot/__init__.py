"""Pictures. Each function takes `ax=`, returns the axes that it drew on, and never calls `show`."""
