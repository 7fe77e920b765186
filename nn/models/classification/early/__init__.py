"""The networks that came before AlexNet."""
