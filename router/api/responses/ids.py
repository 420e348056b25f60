"""An item's id contains its response's, so that a reference to it needs no index in the store."""


def response_id(request_id: str) -> str:
    return f"resp_{request_id}"


def item_id(kind: str, of_response: str, index: int) -> str:
    return f"{kind}_{of_response.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    return response_id(item.partition("_")[2].partition("_")[0])
