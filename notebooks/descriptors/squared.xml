<!-- Every component uses all earlier variables: a quadratic offset, and the integral of a square. -->
<trimap xmlns="TransportMaps" xmlns:st="SpectralToolbox" type="intsq" dim="4">
  <component id="*">
    <avars><vars>*</vars></avars>
    <approx>
      <intsq>
        <constant>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">2</maxord>
              <maxord coord="d">0</maxord>
            </spanorder>
            <spanbasis coord="*"><st:HermiteProbabilistsPolynomial/></spanbasis>
          </linspan>
        </constant>
        <squared>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">2</maxord>
            </spanorder>
            <spanbasis coord="*"><st:ConstantExtendedHermiteProbabilistsFunction/></spanbasis>
          </linspan>
        </squared>
      </intsq>
    </approx>
  </component>
</trimap>
