<!-- The structure of the map in TransportMaps' BOD tutorial: two observations, then two parameters. -->
<trimap xmlns="TransportMaps" xmlns:st="SpectralToolbox" type="intsq" dim="4">
  <component id="*">
    <avars><vars>*</vars></avars>
    <approx>
      <intsq>
        <constant>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">3</maxord>
              <maxord coord="d">0</maxord>
            </spanorder>
            <spanbasis coord="*"><st:HermiteProbabilistsPolynomial/></spanbasis>
          </linspan>
        </constant>
        <squared>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">3</maxord>
              <maxord coord="d">2</maxord>
            </spanorder>
            <spanbasis coord="*"><st:ConstantExtendedHermiteProbabilistsFunction/></spanbasis>
          </linspan>
        </squared>
      </intsq>
    </approx>
  </component>
  <component id="2:4">
    <avars><vars>0:</vars></avars>
    <approx>
      <intsq>
        <constant>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">4</maxord>
              <maxord coord="0:2">3</maxord>
              <maxord coord="d">0</maxord>
            </spanorder>
            <spanbasis coord="*"><st:HermiteProbabilistsPolynomial/></spanbasis>
          </linspan>
        </constant>
        <squared>
          <linspan multidimtype="tensorized" spantype="total">
            <spanorder>
              <maxord coord="*">3</maxord>
              <maxord coord="2:d">4</maxord>
            </spanorder>
            <spanbasis coord="*"><st:ConstantExtendedHermiteProbabilistsFunction/></spanbasis>
          </linspan>
        </squared>
      </intsq>
    </approx>
  </component>
</trimap>
