"""The browser viewer: a FastAPI application and a static page."""
