<!-- An affine lower-triangular map. -->
<trimap xmlns="TransportMaps" xmlns:st="SpectralToolbox" type="linspan" dim="4">
  <component id="*">
    <avars><vars>*</vars></avars>
    <approx>
      <linspan multidimtype="tensorized" spantype="total">
        <spanorder>
          <maxord coord="*">1</maxord>
        </spanorder>
        <spanbasis coord="*"><st:HermiteProbabilistsPolynomial/></spanbasis>
      </linspan>
    </approx>
  </component>
</trimap>
