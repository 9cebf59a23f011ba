"""Turns texts, chats and images into what a model is called on."""
