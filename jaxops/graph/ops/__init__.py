"""The ops that formats share. `_vocabulary` names them, and `_tables` translates to them."""
