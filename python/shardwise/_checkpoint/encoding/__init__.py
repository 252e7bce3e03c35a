"""Python objects as a checkpoint's attachments, without pickle."""
