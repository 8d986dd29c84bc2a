"""The Ray Serve application: an ingress that reads which adapter a request is for, and copies of the whole server."""
