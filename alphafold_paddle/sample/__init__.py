"""The demo's data: seven real chains of earthworm erythrocruorin, wwPDB entry 2GTL (CC0)."""
