"""`splitserve dynamo`: a worker under the frontend and KV router of NVIDIA Dynamo."""
