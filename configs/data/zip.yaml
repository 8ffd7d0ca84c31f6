name: zip
