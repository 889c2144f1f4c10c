"""The FastAPI application. `app.py` joins its middleware and its routers: one for each wire format, and the pages."""
