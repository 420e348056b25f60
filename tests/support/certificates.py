"""PEM files from a throwaway authority."""

from dataclasses import dataclass
from pathlib import Path

import trustme


@dataclass(frozen=True)
class Pems:
    cert: Path
    key: Path
    ca: Path


def issue(folder, *names, **options):
    folder.mkdir()
    pems = Pems(folder / "cert.pem", folder / "key.pem", folder / "ca.pem")
    authority = trustme.CA()
    leaf = authority.issue_cert(*names, **options)
    leaf.cert_chain_pems[0].write_to_path(pems.cert)
    leaf.private_key_pem.write_to_path(pems.key)
    authority.cert_pem.write_to_path(pems.ca)
    return pems
