"""Work on a whole cluster: testing its links, placing a job on it, and comparing fabrics."""
