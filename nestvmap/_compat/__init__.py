"""Every private torch and Dynamo name that nestvmap uses, and every patch."""
