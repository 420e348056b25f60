"""`splitserve bench peers`: splitserve and other servers, on the same cores, with one client."""
