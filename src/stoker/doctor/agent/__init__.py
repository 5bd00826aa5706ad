"""What runs in the script's processes. Only this part of the doctor imports torch."""
