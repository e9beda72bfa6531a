print("Hello from inside the stockade.")
