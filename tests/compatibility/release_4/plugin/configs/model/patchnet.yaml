name: mylab.PatchNet
width: 64
