"""The program that every stage reads and every pass edits, and the work that it is priced by."""
