"""What an output holds, and how each format writes it. `formats` has the table by ending."""
