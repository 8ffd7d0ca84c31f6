name: catalog
