<!-- Four dense components, then a tail in which each uses its own variable alone. -->
<trimap xmlns="TransportMaps" xmlns:st="SpectralToolbox" type="intsq" dim="10">
  <component id=":4">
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
  <component id="*">
    <avars><vars>d</vars></avars>
    <approx>
      <intsq>
        <constant>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="d">0</maxord>
            </spanorder>
            <spanbasis coord="*"><st:HermiteProbabilistsPolynomial/></spanbasis>
          </linspan>
        </constant>
        <squared>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="d">2</maxord>
            </spanorder>
            <spanbasis coord="*"><st:ConstantExtendedHermiteProbabilistsFunction/></spanbasis>
          </linspan>
        </squared>
      </intsq>
    </approx>
  </component>
</trimap>
