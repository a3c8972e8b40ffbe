<algo name="allreduce_one-shot" proto="LL" nchannels="1" nchunksperloop="1" ngpus="3" coll="allreduce" inplace="1" outofplace="0" minBytes="96" maxBytes="191">
  <gpu id="0" i_chunks="1" o_chunks="1" s_chunks="3">
    <tb id="0" send="1" recv="2" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="2" recv="1" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="o" srcoff="0" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="3" deps="0" hasdep="0"/>
      <step s="4" type="re" srcbuf="s" srcoff="2" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="3" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="2" deps="0" hasdep="1"/>
    </tb>
  </gpu>
  <gpu id="1" i_chunks="1" o_chunks="1" s_chunks="2">
    <tb id="0" send="2" recv="0" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="0" recv="2" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="o" srcoff="0" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="2" i_chunks="1" o_chunks="1" s_chunks="2">
    <tb id="0" send="0" recv="1" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="1" recv="0" chan="0">
      <step s="0" type="s" srcbuf="s" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="2" deps="0" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="o" srcoff="0" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>
