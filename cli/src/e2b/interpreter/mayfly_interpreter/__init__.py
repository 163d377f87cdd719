"""The server behind `run_code`, which runs in the guest.

    client ─ HTTP ─► server ─► context ─ a socket and two pipes ─► kernel
                                  └─ asks for a kernel ─► nursery ─ fork ─┘

The nursery has imported and exercised the libraries, so a new kernel costs one fork.
"""
