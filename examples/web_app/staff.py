"""Who may approve orders and see the dashboard. Put your own login here."""

import os
import secrets

from fastapi import HTTPException, Request
from fastapi.security import HTTPBasic

PASSWORD = os.environ["STAFF_PASSWORD"]


async def require_staff(request: Request) -> bool:
    given = await HTTPBasic()(request)
    if not (given and PASSWORD and secrets.compare_digest(given.password.encode(), PASSWORD.encode())):
        raise HTTPException(401, "Wrong password.", {"WWW-Authenticate": "Basic"})
    return True
