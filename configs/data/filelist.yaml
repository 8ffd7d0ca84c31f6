name: filelist
