name: sharded_ddp
