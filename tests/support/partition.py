"""Cuts the link between two containers, inside the network namespace of one of them."""

import contextlib
import json
import subprocess

from tests.support.containers import require_root
from tests.support.programs import require_program

_RULES = """
table inet cut {{
    quota allowance {{ over {allowance} bytes }}
    counter lost {{ }}
    chain incoming {{
        type filter hook input priority 0
        ip saddr {peer} quota name allowance counter name lost drop
    }}
}}
"""


@contextlib.contextmanager
def link_cut_after(allowance, container, peer):
    """Once that many bytes have come from the peer, all that follows is silently lost.

    Yields a function that counts the lost packets.
    """
    require_root("cutting a link")
    namespace = f"--target={container.inspect()['State']['Pid']}"
    command = [require_program("nsenter"), namespace, "--net", require_program("nft")]

    def nft(*arguments, rules=None):
        return subprocess.check_output([*command, *arguments], input=rules, text=True)

    def lost_packets():
        listing = json.loads(nft("--json", "list counter inet cut lost"))
        return listing["nftables"][-1]["counter"]["packets"]

    nft("--file", "-", rules=_RULES.format(allowance=allowance, peer=peer.address))
    try:
        yield lost_packets
    finally:
        nft("delete table inet cut")
