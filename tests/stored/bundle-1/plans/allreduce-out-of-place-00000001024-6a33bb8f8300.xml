<algo name="allreduce_one-shot" proto="LL" nchannels="8" nchunksperloop="8" ngpus="3" coll="allreduce" inplace="0" outofplace="1" minBytes="1024" maxBytes="36863">
  <gpu id="0" i_chunks="8" o_chunks="8" s_chunks="16">
    <tb id="0" send="1" recv="2" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="2" recv="1" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="3" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="10" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="2" dstbuf="o" dstoff="1" cnt="1" depid="11" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="3" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="4" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="2" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="12" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="4" dstbuf="o" dstoff="2" cnt="1" depid="13" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="5" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="5" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="3" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="14" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="6" dstbuf="o" dstoff="3" cnt="1" depid="15" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="7" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="6" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="4" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="16" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="8" dstbuf="o" dstoff="4" cnt="1" depid="17" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="9" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="7" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="5" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="18" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="10" dstbuf="o" dstoff="5" cnt="1" depid="19" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="11" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="8" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="6" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="20" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="12" dstbuf="o" dstoff="6" cnt="1" depid="21" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="13" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="9" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="7" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="22" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="14" dstbuf="o" dstoff="7" cnt="1" depid="23" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="15" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="10" send="1" recv="2" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="11" send="2" recv="1" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="12" send="1" recv="2" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="13" send="2" recv="1" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="14" send="1" recv="2" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="15" send="2" recv="1" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="16" send="1" recv="2" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="9" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="17" send="2" recv="1" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="8" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="18" send="1" recv="2" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="11" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="19" send="2" recv="1" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="10" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="20" send="1" recv="2" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="13" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="21" send="2" recv="1" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="12" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="22" send="1" recv="2" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="15" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="23" send="2" recv="1" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="14" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
  </gpu>
  <gpu id="1" i_chunks="8" o_chunks="8" s_chunks="16">
    <tb id="0" send="2" recv="0" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="0" recv="2" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="3" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="1" dstbuf="s" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="10" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="3" dstbuf="o" dstoff="1" cnt="1" depid="11" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="2" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="4" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="2" dstbuf="s" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="12" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="5" dstbuf="o" dstoff="2" cnt="1" depid="13" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="4" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="5" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="3" dstbuf="s" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="14" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="7" dstbuf="o" dstoff="3" cnt="1" depid="15" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="6" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="6" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="4" dstbuf="s" dstoff="9" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="16" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="9" dstbuf="o" dstoff="4" cnt="1" depid="17" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="8" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="7" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="5" dstbuf="s" dstoff="11" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="18" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="11" dstbuf="o" dstoff="5" cnt="1" depid="19" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="10" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="8" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="6" dstbuf="s" dstoff="13" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="20" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="13" dstbuf="o" dstoff="6" cnt="1" depid="21" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="12" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="9" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="7" dstbuf="s" dstoff="15" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="22" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="15" dstbuf="o" dstoff="7" cnt="1" depid="23" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="14" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="10" send="2" recv="0" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="11" send="0" recv="2" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="12" send="2" recv="0" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="13" send="0" recv="2" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="14" send="2" recv="0" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="15" send="0" recv="2" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="16" send="2" recv="0" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="17" send="0" recv="2" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="8" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="18" send="2" recv="0" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="19" send="0" recv="2" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="10" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="20" send="2" recv="0" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="21" send="0" recv="2" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="12" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="22" send="2" recv="0" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="23" send="0" recv="2" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="14" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
  </gpu>
  <gpu id="2" i_chunks="8" o_chunks="8" s_chunks="16">
    <tb id="0" send="0" recv="1" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="1" recv="0" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="2" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="s" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="0" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="1" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="1" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="3" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="1" dstbuf="s" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="10" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="2" dstbuf="o" dstoff="1" cnt="1" depid="11" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="3" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="4" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="2" dstbuf="s" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="12" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="4" dstbuf="o" dstoff="2" cnt="1" depid="13" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="5" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="5" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="3" dstbuf="s" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="14" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="6" dstbuf="o" dstoff="3" cnt="1" depid="15" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="7" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="6" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="4" dstbuf="s" dstoff="9" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="16" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="8" dstbuf="o" dstoff="4" cnt="1" depid="17" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="9" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="7" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="5" dstbuf="s" dstoff="11" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="18" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="10" dstbuf="o" dstoff="5" cnt="1" depid="19" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="11" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="8" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="6" dstbuf="s" dstoff="13" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="20" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="12" dstbuf="o" dstoff="6" cnt="1" depid="21" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="13" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="9" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="7" dstbuf="s" dstoff="15" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="nop" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="-1" cnt="0" depid="22" deps="1" hasdep="0"/>
      <step s="2" type="re" srcbuf="s" srcoff="14" dstbuf="o" dstoff="7" cnt="1" depid="23" deps="1" hasdep="0"/>
      <step s="3" type="re" srcbuf="s" srcoff="15" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
    <tb id="10" send="0" recv="1" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="11" send="1" recv="0" chan="1">
      <step s="0" type="s" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="1" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="12" send="0" recv="1" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="13" send="1" recv="0" chan="2">
      <step s="0" type="s" srcbuf="i" srcoff="2" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="2" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="14" send="0" recv="1" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="15" send="1" recv="0" chan="3">
      <step s="0" type="s" srcbuf="i" srcoff="3" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="3" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="16" send="0" recv="1" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="8" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="17" send="1" recv="0" chan="4">
      <step s="0" type="s" srcbuf="i" srcoff="4" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="4" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="18" send="0" recv="1" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="10" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="19" send="1" recv="0" chan="5">
      <step s="0" type="s" srcbuf="i" srcoff="5" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="5" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="20" send="0" recv="1" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="12" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="21" send="1" recv="0" chan="6">
      <step s="0" type="s" srcbuf="i" srcoff="6" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="6" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="22" send="0" recv="1" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="s" dstoff="14" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="23" send="1" recv="0" chan="7">
      <step s="0" type="s" srcbuf="i" srcoff="7" dstbuf="i" dstoff="-1" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="r" srcbuf="i" srcoff="-1" dstbuf="o" dstoff="7" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
  </gpu>
</algo>
